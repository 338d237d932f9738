def clean(batch):
    return {"text": [text[:10] for text in batch["text"]]}
