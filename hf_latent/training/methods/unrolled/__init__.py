"""Unrolled latents: each is made from the one before, as when answering. Coconut, SIM-CoT and CODI are terms of it.

    shared    prompt without its last token
    teacher   last prompt token | steps               | cue answer
    student   last prompt token | START z1 ... zN END | cue answer

Each branch feeds the prompt's last token itself, so that it owns the state which predicts its first token. Prompts are
padded on the left, and everything after them on the right.
"""
