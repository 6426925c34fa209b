"""A model of your own as a unit. The fleet loads it for its first job, and evicts it like any other."""

from collections.abc import Callable
from typing import Any

from transformers import pipeline


def load(device: str, model: str) -> Callable[[Any], Any]:
    classifier = pipeline("text-classification", model=model, device=device)

    def classify(payload: Any) -> Any:
        """The payload is a text, or in a chain the whole previous result, such as a transcript."""
        return classifier(payload if isinstance(payload, str) else payload["text"], truncation=True)[0]

    return classify
