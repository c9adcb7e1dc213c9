"""Readable models, and a reference that takes one token of one row at a time and shares no code with the passes."""

from itertools import chain

import torch
from torch.nn import functional as F

from hf_latent import LatentForCausalLM

from ..helpers import backbone, scramble, tokenizer, trainer_for

CODE = "def twice(n):\n    if n:\n\treturn  2 * n  \n\n\n  é 漢"
ROWS = [
    {"prompt": "1 + 1 ?", "steps": ["1 + 1 = 2"], "completion": "2 3 4 5"},
    {"prompt": "3 + 1 * 2 ?", "steps": ["3 + 1 = 4", "4 * 2 = 1"], "completion": "1 6 0 6"},
    {"prompt": "6 - 2 * 3 - 1 + 4 ?", "steps": ["6 - 2 = 4", "4 * 3 = 5", "5 - 1 = 4", "4 + 4 = 1"], "completion": "1"},
    {"prompt": "5", "steps": [CODE], "completion": "0"},
]


def new_model(family="llama", base=None, **config):
    return LatentForCausalLM.from_backbone(backbone(family, **base or {}), tokenizer(), **config)


def readable_trainer(model, *args, **options):
    return trainer_for(model, *args, latent_training="readable", **options)


def learnt(model, folder, rows=ROWS, **options):
    """A checkpoint that knows `rows` by heart."""
    settings = {"max_steps": 150, "gate_weight": 0, "chunk_threshold": 0.7, "logging_steps": 1000} | options
    trainer = readable_trainer(model, folder, rows, **settings)
    trainer.train()
    trainer.save_model()
    return folder


@torch.no_grad()
def stir(codec, opening=1):
    """Its gate is then open at some tokens, at more with a larger `opening`, and its decoder sure of only some."""
    scramble(codec.encoder, codec.first, codec.second, codec.head, codec.gate.output, std=0.3)
    for table in (codec.offsets, codec.matches, codec.gate.offsets, codec.gate.matches):
        table.normal_(std=0.5)
    codec.head.weight.mul_(3)
    codec.gate.output.bias.fill_(opening)


def random_model(family="llama", model=None):
    """Untrained. Its chunks differ in length, and some of its rows come to the cue, which is one token."""
    model = model or new_model(family)
    readable_trainer(model)
    stir(model.codec)
    model.config.update({"chunk_threshold": 0.4, "num_latent_steps": 9})
    model.generation_config.max_new_tokens = 5
    inputs = model.eval().tokenizer(["3 + 5 ?"], return_tensors="pt")
    cue = model.generate(**inputs, return_dict_in_generate=True).thought_ids[0, 3, :1].tolist()
    model.config.update({"cue_ids": cue, "cue": model.tokenizer.decode(cue)})
    return model


def with_exit(family="llama"):
    model = random_model(model=new_model(family, latent_exits=True, exit_layers=[0]))
    scramble(model.latent_exits.gates, model.latent_exits.maps["0"].ready, std=0.1)
    model.latent_exits.gates["0"].gate_proj.bias.data.zero_()
    return model


def guess_after(text):
    for size in range(6, 0, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return text[end], size
    return text[-1], 0


def normed(x):
    return x / (x.square().mean() + 1e-6).sqrt()


def features(model, token):
    scaler, embed = model.codec.token_scaler, model.get_input_embeddings()(torch.tensor(token)).detach()
    return model.codec.token(normed((embed - scaler.mean) / scaler.std))


def gated(mlp, *parts):
    gate, value = mlp.up(torch.cat([normed(part) for part in parts])).chunk(2)
    return mlp.down(F.silu(gate) * value)


def keyed(model, chunk):
    return sum(features(model, token) * key for token, key in zip(chunk, model.codec.keys, strict=False))


def latent_of(model, chunk):
    embeds = model.get_input_embeddings()(torch.tensor(chunk))
    if len(chunk) == 1:
        return embeds[0]
    correction = gated(model.codec.encoder, keyed(model, chunk), features(model, chunk[-1]))
    mean, std = model.codec.token_scaler.mean, model.codec.token_scaler.std
    return mean + (embeds - mean).sum(0) / len(chunk) ** 0.5 + 0.1 * correction * std


def context_of(model, text):
    guess, match = guess_after(text)
    return [features(model, token) for token in [*[text[0]] * 3, *text, guess][-5:]], guess, match


def gate_after(model, text, chunk):
    """The probability that `chunk`, which ends `text`, goes on."""
    gate, (context, _, match) = model.codec.gate, context_of(model, text)
    hidden = gate.hidden(torch.cat(context).detach()) + gate.matches[match] + gate.offsets[len(chunk) - 1]
    return gate.output(hidden.relu())[0].double().sigmoid()


def decoder_after(model, state, text, chunk):
    """The probability of each token that the decoder can write, and under None that of any other."""
    codec, (context, guess, match) = model.codec, context_of(model, text)
    state = codec.state(normed((state - codec.state_scaler.mean) / codec.state_scaler.std))
    around = sum(part * key for part, key in zip(context, codec.context_keys, strict=True))
    x = state + context[3] + codec.offsets[len(chunk) - 1] + codec.matches[match]
    x = x + gated(codec.first, state, keyed(model, chunk), context[3], around)
    known = [token for token in codec.vocabulary.tolist() if token >= 0]
    logits = codec.head(normed(x + gated(codec.second, x)))[: 2 + len(known)].double()
    copied, other, *rest = (logits - logits.max().detach()).exp()
    shares = dict(zip(known, rest, strict=True)) | {None: other}
    if match:
        shares[guess] = shares.get(guess, 0) + copied
    total = sum(shares.values())
    return {token: share / total for token, share in shares.items()}


def whole_pass(model, prompt, chunks, answer=()):
    """The stock backbone's logits and final states, from the prompt's last token on."""
    embed = model.get_input_embeddings()
    inputs = [*embed(torch.tensor(prompt)), *(latent_of(model, chunk) for chunk in chunks)]
    inputs += [embed(torch.tensor(token)) for token in answer]
    output = model.backbone(inputs_embeds=torch.stack(inputs)[None], use_cache=False, output_hidden_states=True)
    return output.logits[0, len(prompt) - 1 :], output.hidden_states[-1][0, len(prompt) - 1 :]


@torch.no_grad()
def greedy_chunks(model, prompt, threshold):
    chunks, chain, cue, eos = [], [], model.config.cue_ids, model.tokenizer.eos_token_id

    def has_ended():
        return chain[-len(cue) :] == cue or chain[-1:] == [eos]

    while len(chunks) < model.config.num_latent_steps and not has_ended():
        logits, states = whole_pass(model, prompt, chunks)
        chunks.append(chunk := [int(logits[-1].argmax())])
        chain.append(chunk[0])
        while len(chunk) < 16 and not has_ended() and gate_after(model, prompt + chain, chunk) > threshold:
            shares = decoder_after(model, states[-1], prompt + chain, chunk)
            if shares[token := max(shares.keys() - {None}, key=shares.get)] <= threshold:
                break
            chunk.append(token)
            chain.append(token)
    return chunks


def fed(model, chunks):
    cue = model.config.cue_ids
    return chunks if [*chain(*chunks)][-len(cue) :] == cue else chunks + [[token] for token in cue]


def listed(thought_ids):
    return [
        [[token for token in chunk if token >= 0] for chunk in row if chunk[0] >= 0] for row in thought_ids.tolist()
    ]
