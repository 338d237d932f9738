# A question and two answers to a row, each cut and padded to its own length.
#   DATA=my/folder tokenmill run examples/three_columns.yaml
memory: 1GB
steps:
  - tokenize:
      input: ${DATA}/qa.csv
      tokenizer: google-bert/bert-base-multilingual-uncased
      text: [q, a1, a2]
      max-length: {q: 128, a1: 64, a2: 64}
      pad: true
      output: ${OUT:-out}/qa
