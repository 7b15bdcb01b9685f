"""The torch networks and their trained weights.

Everything here is exported, so it is limited to what phone accelerators run: rank 4 with a leading batch axis,
no gather, constants only on the right of a matrix product, and magnitudes within fp16's normal range.
"""
