# A large BPE from a folder of .txt files. The recipe is an untrained tokenizer, as `Tokenizer.save` writes it.
#   DATA=my/folder tokenmill run examples/train_multilingual.yaml
memory: ${MEMORY:-12GB}
steps:
  - train:
      input: ${DATA}/texts
      like: examples/multilingual_recipe.json
      vocab-size: 200261
      special-tokens: ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]
      output: ${OUT:-out}/tokenizer
