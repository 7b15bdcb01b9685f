"""`nndvs demo`: a web page that stabilizes a phone's camera, and its server."""
