# From raw text to a tokenizer and a packed, shuffled dataset. Each step reads the one before it.
#   DATA=my/folder tokenmill run examples/pretraining.yaml
memory: 2GB
steps:
  - train:
      input: ${DATA}/texts
      split-by: file
      preset: gpt2
      vocab-size: ${VOCAB_SIZE:-32000}
      output: ${OUT:-out}/tokenizer
  - tokenize:
      input: ${DATA}/texts
      split-by: file
      append-eos: true
      output: ${OUT:-out}/documents
  - split:
      fraction: {validation: 0.1}
      output: ${OUT:-out}/splits
  - pack:
      length: 2048
      output: ${OUT:-out}/packed
  - shuffle:
      seed: 0
      output: ${OUT:-out}/shuffled
