# From a crawl and two other sources to one mixture that is ready to train on.
# A step with no `input` reads the one before it.
#   DATA=my/folder tokenmill run examples/pretraining.yaml
#
# crawl/       WARC or WET files
# benchmarks/  test sets with the column `question`
# books/       one .txt file for each book
# code/        JSON Lines or Parquet, with the columns `content` and `license`
memory: 2GB
steps:
  - clean:
      input: ${DATA}/crawl
      language: en
      filter: gopher,c4,fineweb
      decontaminate: &benchmarks ${DATA}/benchmarks:question
      redact: email,ip
      keep: url
      output: ${OUT:-out}/web/text
  - dedup: {near: 0.8, output: "${OUT:-out}/web/unique"}
  - split: {fraction: {validation: 0.01}, output: "${OUT:-out}/web/splits"}
  - tokenize:
      tokenizer: &tokenizer ${TOKENIZER:-openai-community/gpt2}
      append-eos: true
      output: ${OUT:-out}/web/documents
  - pack: {length: 2048, output: "${OUT:-out}/web/packed"}

  - clean:
      input: ${DATA}/books
      split-by: file
      decontaminate: *benchmarks
      output: ${OUT:-out}/books/text
  # A book that is also on the web stays only there.
  - dedup: {near: 0.8, against: "${OUT:-out}/web/unique", output: "${OUT:-out}/books/unique"}
  - split: {fraction: {validation: 0.01}, output: "${OUT:-out}/books/splits"}
  - tokenize: {tokenizer: *tokenizer, append-eos: true, output: "${OUT:-out}/books/documents"}
  - pack: {length: 2048, output: "${OUT:-out}/books/packed"}

  - clean:
      input: ${DATA}/code
      text: content
      where: license in mit,apache-2.0
      decontaminate: *benchmarks
      output: ${OUT:-out}/code/text
  - dedup: {output: "${OUT:-out}/code/unique"}
  - split: {fraction: {validation: 0.01}, output: "${OUT:-out}/code/splits"}
  - tokenize: {tokenizer: *tokenizer, append-eos: true, output: "${OUT:-out}/code/documents"}
  - pack: {length: 2048, output: "${OUT:-out}/code/packed"}

  - mix:
      input:
        web: ${OUT:-out}/web/packed
        books: ${OUT:-out}/books/packed
        code: ${OUT:-out}/code/packed
      share: {web: 0.6, books: 0.15, code: 0.25}
      output: ${OUT:-out}/mixture
