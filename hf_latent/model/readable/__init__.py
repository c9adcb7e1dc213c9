"""Readable latents: each is the encoding of a few tokens of the chain, so it can be read, sampled and scored.

    state ──LM head──▶ first token ──decoder, while the gate is open──▶ more tokens ──encoder──▶ the next latent

The backbone runs once for a chunk, and a hard token starts a new one. Thinking ends with the cue. Decoding and then
encoding again is from CALM, PIPO (arXiv 2605.27255) and SLT (arXiv 2605.25745).
"""
