"""Jobs on video files, which connect the runtime to a decoder and an encoder."""
