"""Representative footage, layer sensitivity, and the plan of which layers to quantize."""
