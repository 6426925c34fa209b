"""Chat models for tests: a small real one, tiny random ones, and out-of-memory errors on demand."""

import itertools

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Write a long story about a ferry."


def tiny_chat(folder, kind="qwen3", template=None, **config):
    """Save a chat model with random weights and a token for each byte."""
    import tokenizers
    import torch
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 257}
    ends = {"eos_token_id": 256, "bos_token_id": 256, "pad_token_id": 256}
    if kind == "qwen3":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 1, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(kind, **sizes | ends | config)
    torch.manual_seed(0)
    auto = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    auto.from_config(config).save_pretrained(folder)
    return folder


def run_out_of_memory(device="cpu"):
    import torch

    torch.empty(2**50, dtype=torch.uint8, device=device)


def out_of_memory_trigger(device="cpu"):
    """A function unit. After a call, the next Llama to run gets an out-of-memory error at its fourth token."""
    import torch

    def arm(_):
        tokens = itertools.count(1)

        def hook(module, args):
            if type(module).__name__ == "LlamaForCausalLM" and next(tokens) == 4:
                handle.remove()
                run_out_of_memory()

        handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)

    return arm
