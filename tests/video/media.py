"""Helpers that write small video files and read them back, independently of the code under test."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from nndvs.video import Frame, Planes

SYNC_TOLERANCE_S = 0.001
CLICK_TIME_S = 0.25
_ENCODER_OPTIONS = {
    "libx264": {"preset": "superfast", "crf": "10"},
    "libx265": {"preset": "ultrafast", "crf": "10", "x265-params": "log-level=none"},
    "libvpx": {"deadline": "realtime", "b": "1M"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "10"},
}


def copy_planes(frames: Iterator[Frame]) -> Iterator[Planes]:
    for frame in frames:
        yield tuple(plane.copy() for plane in frame.planes)


def make_numbered_frame(index: int, width: int = 64, height: int = 48) -> np.ndarray:
    """Return noise, which makes packets large, below a band whose brightness encodes `index`."""
    rgb = np.random.default_rng(index).integers(0, 256, (height, width, 3), np.uint8)
    rgb[:16] = 8 * (index % 32)
    return rgb


def read_frame_number(rgb: np.ndarray) -> int:
    return round(float(np.median(rgb[:12])) / 8)


def make_video(
    path: Path,
    *,
    count: int = 12,
    frames: Sequence[np.ndarray | av.VideoFrame] | None = None,
    ticks: Sequence[int] | None = None,
    time_base: Fraction = Fraction(1, 25),
    rate: Fraction | int = 25,
    codec: str = "libx264",
    options: dict[str, str] | None = None,
    muxer_options: dict[str, str] | None = None,
    audio: Sequence[str] = (),
    audio_start_s: float = 0,
    audio_layout: str = "mono",
    subtitles: str | None = None,
    rotation: tuple[int, bool] | None = None,
    tags: dict[str, str] | None = None,
    video_tags: dict[str, str] | None = None,
    chapters: Sequence[str] = (),
    **encoder_settings: object,
) -> Path:
    """Audio tracks precede the video track. Each is one second long, with a click at CLICK_TIME_S."""
    frames = frames or [make_numbered_frame(index) for index in range(len(ticks) if ticks else count)]
    frames = [
        frame if isinstance(frame, av.VideoFrame) else av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames
    ]
    with av.open(f"file:{path}", "w", container_options=muxer_options) as output:
        output.metadata.update(tags or {})
        output.set_chapters(
            [
                {
                    "id": index + 1,
                    "start": index,
                    "end": index + 1,
                    "time_base": Fraction(1, 5),
                    "metadata": {"title": title},
                }
                for index, title in enumerate(chapters)
            ]
        )
        audio_streams = [output.add_stream(name, 48000, layout=audio_layout) for name in audio]
        for stream, language in zip(audio_streams, ["eng", "fra"], strict=False):
            stream.metadata["language"] = language
        size = {"width": frames[0].width, "height": frames[0].height}
        options = _ENCODER_OPTIONS.get(codec, {}) | (options or {})
        video = output.add_stream(codec, rate, options, time_base=time_base, **size, **encoder_settings)
        video.metadata.update(video_tags or {})
        if rotation:
            video.set_display_rotation(rotation[0], hflip=rotation[1])
        packets = _add_subtitle_stream(output, subtitles) if subtitles else []
        for index, frame in enumerate(frames):
            frame.pts = ticks[index] if ticks else index
            frame.time_base = time_base
            packets += video.encode(frame)
        packets += video.encode(None)
        for packet in packets:
            packet.duration = packet.duration or max(1, round(1 / (rate * Fraction(1 * time_base))))
        for stream in audio_streams:
            packets += stream.encode(_generate_click(audio_start_s, audio_layout)) + stream.encode(None)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def _generate_click(start_s: float, layout: str) -> av.AudioFrame:
    from_click_s = start_s + np.arange(48000) / 48000 - CLICK_TIME_S
    wave = 0.8 * np.exp(-((from_click_s / 0.001) ** 2)) * np.cos(2 * np.pi * 1000 * from_click_s)
    channels = np.tile(wave.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
    audio_frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    audio_frame.sample_rate = 48000
    audio_frame.time_base = Fraction(1, 48000)
    audio_frame.pts = round(start_s * 48000)
    return audio_frame


CUES = [(0.04, 0.12, "Bonjour"), (0.28, 0.16, "déjà vu")]


def _add_subtitle_stream(output: av.container.OutputContainer, codec: str) -> list[av.Packet]:
    header = av.CodecContext.create("srt", "r")
    header.open()
    stream = output.add_stream(codec, subtitle_header=header.subtitle_header)
    stream.metadata["language"] = "fra"
    packets = []
    for start_s, duration_s, text in CUES:
        cue = av.subtitles.subtitle.SubtitleSet.create(f"0,0,Default,,0,0,0,,{text}".encode(), 0, 0)
        packet = stream.codec_context.encode_subtitle(cue)
        packet.stream = stream
        packet.time_base = Fraction(1, 1000)
        packet.pts = packet.dts = round(start_s * 1000)
        packet.duration = round(duration_s * 1000)
        packets.append(packet)
    return packets


def read_cues(path: Path) -> list[tuple[float, float, str]]:
    with av.open(path) as file:
        return [
            (float(packet.pts * packet.time_base), float(packet.duration * packet.time_base), cue.dialogue.decode())
            for packet in file.demux(subtitles=0)
            if packet.size
            for cue in packet.decode()
        ]


def decode_frames(path: Path) -> list[av.VideoFrame]:
    with av.open(f"file:{path}") as file:
        return list(file.decode(video=0))


def read_timestamps_s(path: Path) -> list[float]:
    return [frame.time for frame in decode_frames(path)]


def read_frame_numbers(path: Path) -> list[int]:
    return [read_frame_number(frame.to_ndarray(format="rgb24")) for frame in decode_frames(path)]


def read_track_codecs(path: Path) -> list[str]:
    with av.open(path) as file:
        return [
            stream.codec_context.codec.canonical_name if stream.codec_context else stream.type
            for stream in file.streams
        ]


def read_audio_samples(path: Path, track: int = 0, rate: int = 48000) -> np.ndarray:
    """Return mono samples from time zero, as a player would output them."""
    resampler = av.AudioResampler("flt", "mono", rate)
    with av.open(path) as file:
        audio_frames = list(file.decode(audio=track))
    start = round(audio_frames[0].time * rate)
    samples = np.concatenate(
        [part.to_ndarray()[0] for audio_frame in audio_frames for part in resampler.resample(audio_frame)]
    )
    return np.pad(samples, (start, 0)) if start >= 0 else samples[-start:]


def find_click_time_s(path: Path, track: int = 0) -> float:
    return int(np.argmax(read_audio_samples(path, track))) / 48000


def insert_box(path: Path, parent_types: Sequence[bytes], box: bytes) -> Path:
    """Append `box` to the last of the nested `parent_types`. The file's `moov` box must follow its media data."""
    data = bytearray(path.read_bytes())
    type_offset = data.rindex(b"moov")
    for parent_type in parent_types:
        type_offset = data.index(parent_type, type_offset)
        size = int.from_bytes(data[type_offset - 4 : type_offset])
        data[type_offset - 4 : type_offset] = (size + len(box)).to_bytes(4)
    end = type_offset - 4 + size
    path.write_bytes(data[:end] + box + data[end:])
    return path
