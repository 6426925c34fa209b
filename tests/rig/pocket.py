"""Pocket TTS with random weights, as transformers saves it. Its output is noise."""

import json
import string

#: The prompt layout that transformers' processor expects: the voice, the text, and the token that starts the audio.
TEMPLATE = (
    "{% for item in messages[0].content %}{% if item.type == 'audio' %}<voice_start><voice>"
    "{% else %}{{ item.text }}{% endif %}{% endfor %}<sound_start>"
)
SPECIAL_TOKENS = {
    "audio_prompt_token": "<voice>",
    "audio_latent_token": "<sound>",
    "audio_prompt_bos_token": "<voice_start>",
    "audio_bos_token": "<sound_start>",
}


def tiny_pocket(folder, seed=0, eos_threshold=-1e9, full_codec=False):
    """Save a tiny Pocket TTS. With `full_codec`, the codec that encodes a voice's reference has its real size."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(seed)
    tokens = ["<unk>", "<s>", "</s>", "<pad>", *string.printable[:95], *SPECIAL_TOKENS.values()]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=letters, unk_token="<unk>", pad_token="<pad>", extra_special_tokens=SPECIAL_TOKENS
    )
    small = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "latent_dim": 32}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    codec = transformers.PocketTTSAudioTokenizerConfig(
        **{} if full_codec else small | {"num_filters": 4, "upsample_groups": 16}
    )
    transformers.PocketTTSAudioTokenizerModel(codec).save_pretrained(folder / "codec")
    head = {"hidden_size": 16, "num_hidden_layers": 1, "latent_dim": 32, "condition_dim": 16}
    ids = {f"{name}_id": vocabulary[token] for name, token in SPECIAL_TOKENS.items()}
    config = transformers.PocketTTSConfig(vocab_size=len(tokens), flow_head_config=head, **small, **ids)
    network = transformers.PocketTTSForConditionalGeneration(config)
    network.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_threshold": eos_threshold}))
    transformers.PocketTTSProcessor(
        transformers.PocketTTSFeatureExtractor(),
        tokenizer,
        transformers.PocketTTSAudioTokenizerModel.from_pretrained(folder / "codec"),
        TEMPLATE,
    ).save_pretrained(folder)
    return folder
