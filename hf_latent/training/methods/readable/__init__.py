"""Readable latents: the gate cuts each chain into chunks, and one pass of the backbone trains on them all.

    prompt | z1 ... zn | answer        z_i = codec.encode(chunk i of the chain and its cue)

The LM head learns each chunk's first token, the decoder the others, and the gate where the decoder is right. So chunks
begin as single tokens, and grow as the run goes on. `model/readable` has the modules.
"""
