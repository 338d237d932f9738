# From three raw sources to one mixture that is ready to train on. A step with no `input` reads the one before it.
#   DATA=my/folder tokenmill run examples/pretraining.yaml
#
# web/    JSON Lines or Parquet, with the columns `text` and `language`
# books/  one .txt file for each book
# code/   JSON Lines or Parquet, with the columns `content` and `license`
memory: 2GB
steps:
  - tokenize:
      input: ${DATA}/web
      where: language == en
      min-length: 50
      tokenizer: &tokenizer ${TOKENIZER:-openai-community/gpt2}
      append-eos: true
      output: ${OUT:-out}/web/documents
  - dedup: {near: 0.8, output: "${OUT:-out}/web/unique"}
  - split: {fraction: {validation: 0.01}, output: "${OUT:-out}/web/splits"}
  - pack: {length: 2048, output: "${OUT:-out}/web/packed"}

  - tokenize:
      input: ${DATA}/books
      split-by: file
      tokenizer: *tokenizer
      append-eos: true
      output: ${OUT:-out}/books/documents
  # A book that is also on the web stays only there.
  - dedup: {near: 0.8, against: "${OUT:-out}/web/unique", output: "${OUT:-out}/books/unique"}
  - split: {fraction: {validation: 0.01}, output: "${OUT:-out}/books/splits"}
  - pack: {length: 2048, output: "${OUT:-out}/books/packed"}

  - tokenize:
      input: ${DATA}/code
      text: content
      where: license == mit
      tokenizer: *tokenizer
      append-eos: true
      output: ${OUT:-out}/code/documents
  - dedup: {output: "${OUT:-out}/code/unique"}
  - split: {fraction: {validation: 0.01}, output: "${OUT:-out}/code/splits"}
  - pack: {length: 2048, output: "${OUT:-out}/code/packed"}

  - mix:
      input:
        web: ${OUT:-out}/web/packed
        books: ${OUT:-out}/books/packed
        code: ${OUT:-out}/code/packed
      share: {web: 0.6, books: 0.15, code: 0.25}
      output: ${OUT:-out}/mixture
