"""Qwen3-ASR and its forced aligner with random weights, as transformers saves them."""

SPECIAL_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_AUDIO = "<|audio_start|><|audio_pad|><|audio_end|>"
#: The prompt layouts that transformers' processor expects, for recognition and for alignment.
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for item in message.content %}"
    f"{{% if item.type == 'audio' %}}{_AUDIO}{{% else %}}{{{{ item.text }}}}{{% endif %}}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
)
_ALIGNING = (
    f"{{% for item in messages[0].content %}}{{% if item.type == 'audio' %}}{_AUDIO}"
    "{% else %}{{ item.text }}<timestamp><timestamp>{% endif %}{% endfor %}"
)


def tiny_qwen(folder, *, aligner=False):
    import tokenizers
    import torch
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={each: at for at, each in enumerate([*letters, "<|endoftext|>"])},
        merges=[],
        extra_special_tokens=SPECIAL_TOKENS,
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<asr_text>", "<timestamp>"])
    extractor = transformers.Qwen3ASRFeatureExtractor()
    transformers.Qwen3ASRProcessor(extractor, tokenizer, _ALIGNING if aligner else _CHAT).save_pretrained(
        folder
    )
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 32}
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    id_of = tokenizer.convert_tokens_to_ids
    config = transformers.Qwen3ASRConfig(
        audio_config=audio | {"output_dim": 32, "downsample_hidden_size": 8, "initializer_range": 0.3},
        text_config=text | {"initializer_range": 0.5},
        audio_token_id=id_of("<|audio_pad|>"),
        timestamp_token_id=id_of("<timestamp>"),
        pad_token_id=id_of("<|endoftext|>"),
        eos_token_id=[id_of("<|endoftext|>"), id_of("<|im_end|>")],
        initializer_range=0.3,
        **{"num_labels": 90} if aligner else {},
    )
    torch.manual_seed(0)
    kind = (
        transformers.Qwen3ASRForTokenClassification
        if aligner
        else transformers.Qwen3ASRForConditionalGeneration
    )
    model = kind(config).eval()
    model.save_pretrained(folder)
    return model
