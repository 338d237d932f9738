import helpers


def clean(batch):
    return {"text": [helpers.shorten(text) for text in batch["text"]]}
