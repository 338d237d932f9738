steps:
  - tokenize: {input: corpus, tokenizer: counts, keep: id, append-eos: true, emit: [labels, length], on-bad-record: skip, output: labelled}
  - pack: {length: 32, output: packed}
