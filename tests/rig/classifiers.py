"""Tiny token classifiers for the `pii` kind, which need no download."""

import string

import torch
import transformers


def _save_tokenizer(folder):
    """A tokenizer with a token for each letter. Returns the tokens' numbers."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    vocabulary += [f"##{each}" for each in string.ascii_lowercase]
    numbers = {token: number for number, token in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=numbers).save_pretrained(folder)
    return numbers


def letter_classifier(folder, labels):
    """A BERT that reads 32 letters at a time, and gives its last label to each `q`, and the first to all else."""
    numbers = _save_tokenizer(folder)
    sizes = {
        "hidden_size": 2,
        "num_hidden_layers": 0,
        "num_attention_heads": 1,
        "max_position_embeddings": 32,
    }
    config = transformers.BertConfig(vocab_size=len(numbers), id2label=dict(enumerate(labels)), **sizes)
    model = transformers.BertForTokenClassification(config).requires_grad_(False)
    embeddings = model.bert.embeddings.word_embeddings.weight
    embeddings[:] = torch.tensor([9.0, 0])
    embeddings[[numbers["q"], numbers["##q"]]] = torch.tensor([0, 9.0])
    model.classifier.weight[0, 0] = model.classifier.weight[-1, 1] = 9
    model.save_pretrained(folder)
    return folder


def tiny_privacy_filter(folder):
    """The default model's architecture with random weights, and a bias that makes every word a name."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_local_experts": 8}
    config = transformers.OpenAIPrivacyFilterConfig(
        vocab_size=len(_save_tokenizer(folder)),
        pad_token_id=0,
        eos_token_id=0,
        id2label={0: "O", 1: "B-private_person"},
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.OpenAIPrivacyFilterForTokenClassification(config).requires_grad_(False)
    model.score.bias[1] = 9
    model.to(torch.bfloat16).save_pretrained(folder)
