"""Pocket TTS with random weights, as transformers saves it. It makes noise."""

import json
import string

#: The layout that the processor's source describes: the voice, the text, and the first place for sound.
TEMPLATE = (
    "{% for item in messages[0].content %}{% if item.type == 'audio' %}<voice_start><voice>"
    "{% else %}{{ item.text }}{% endif %}{% endfor %}<sound_start>"
)
MARKS = {
    "audio_prompt_token": "<voice>",
    "audio_latent_token": "<sound>",
    "audio_prompt_bos_token": "<voice_start>",
    "audio_bos_token": "<sound_start>",
}


def tiny_pocket(folder, seed=0, eos_threshold=-1e9, full_codec=False):
    """With `full_codec`, what reads a reference has its real size."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(seed)
    tokens = ["<unk>", "<s>", "</s>", "<pad>", *string.printable[:95], *MARKS.values()]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=letters, unk_token="<unk>", pad_token="<pad>", extra_special_tokens=MARKS
    )
    small = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "latent_dim": 32}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    codec = transformers.PocketTTSAudioTokenizerConfig(
        **{} if full_codec else small | {"num_filters": 4, "upsample_groups": 16}
    )
    transformers.PocketTTSAudioTokenizerModel(codec).save_pretrained(folder / "codec")
    head = {"hidden_size": 16, "num_hidden_layers": 1, "latent_dim": 32, "condition_dim": 16}
    ids = {f"{name}_id": vocabulary[mark] for name, mark in MARKS.items()}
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
