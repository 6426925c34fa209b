"""A Parakeet with random weights, which needs no download."""

import itertools
import string

REAL = "nvidia/parakeet-tdt-0.6b-v3"


def tiny_parakeet(folder, *, silent=False, forced=False, tokens=56, encoder=None, **options):
    """Save a tiny Parakeet. With `silent` it emits a blank for each frame, and with `forced` a word for every two."""
    import tokenizers
    import torch
    import transformers

    vocabulary = [
        "<unk>",
        "<pad>",
        ".",
        *(mark + letter for mark in ("", "▁") for letter in string.ascii_lowercase),
        *(f"▁{number}" for number in range(tokens - 56)),
        "<blank>",
    ]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: at for at, each in enumerate(vocabulary)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "<pad>", "<blank>"])
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    shape |= {
        "subsampling_conv_channels": 16,
        "num_mel_bins": 128,
        "initializer_range": 0.15,
        "scale_input": False,
    }
    config = transformers.ParakeetTDTConfig(
        encoder_config=shape | (encoder or {}),
        vocab_size=len(vocabulary),
        blank_token_id=len(vocabulary) - 1,
        pad_token_id=1,
        **{"decoder_hidden_size": 32} | options,
    )
    torch.manual_seed(0)
    model = transformers.ParakeetForTDT(config).eval()
    with torch.no_grad():
        # Fresh biases, gains and statistics are zeros and ones, which would hide a mistake in folding them.
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 and "inv_freq" not in name:
                tensor += 0.2 * torch.rand_like(tensor)
        model.joint.head.bias[config.blank_token_id] += 100 if silent else 1
        # The logits after the vocabulary's are those of the durations: 0 frames, 1 frame, and so on.
        if silent:
            model.joint.head.bias[len(vocabulary) + 1] += 100
        if forced:
            model.joint.head.bias[[vocabulary.index("▁a"), len(vocabulary) + 2]] += 100
    model.generation_config.decoder_start_token_id = config.blank_token_id
    model.generation_config.suppress_tokens = list(
        range(len(vocabulary), len(vocabulary) + len(config.durations))
    )
    model.save_pretrained(folder)
    transformers.ParakeetFeatureExtractor(feature_size=config.encoder_config.num_mel_bins).save_pretrained(
        folder
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def searched(engine, unit, windows):
    """The tokens and frames from both searches. Every other window has other keywords."""
    from speechfleet.worker.models.parakeet.engine import Favouring
    from speechfleet.worker.models.parakeet.keyword_trie import keyword_trie

    by_text = unit.processor.vocabulary.tokens_by_text
    pairs = [f"{one} {other}" for one, other in itertools.permutations(string.ascii_lowercase, 2)]
    favourings = [Favouring(keyword_trie(by_text, each)) for each in (pairs[::2], ["bed", "a cab"])]
    favoured = engine.search_keywords(windows, [favourings[at % 2] for at in range(len(windows))])
    return [each[:, :2].tolist() for each in (*engine.search(windows), *favoured)]
