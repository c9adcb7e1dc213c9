"""Teacher-forced latents: every latent of a row is trained in one pass of the backbone.

    training    prompt | start z1 ... zn end | cue answer     z_i = step_encoder(chunk i of the chain) + noise
    answering   prompt | start z1 ... zn end | cue answer     z_i = projection(the state before it)

One pass over given latents is from CoLaR (arXiv 2505.16552) and Latent-SFT (arXiv 2510.15522). Here the encoder is
trained together with the model.
"""
