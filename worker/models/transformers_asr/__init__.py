"""The `transformers` kind: any speech-recognition model that the library has classes for."""
