# A corpus that grows every night. A rerun works on the new files, and a running loader can go on over the result.
#   DATA=my/folder tokenmill run examples/nightly.yaml
#
# Name the files so that the new ones sort last, as dates such as 2027-01-31.jsonl do.
memory: 2GB
steps:
  - clean: {input: "${DATA}", redact: "email,ip", output: "${OUT:-out}/text"}
  - dedup: {near: 0.8, output: "${OUT:-out}/unique"}
  - split: {fraction: {validation: 0.01}, output: "${OUT:-out}/splits"}
  - tokenize:
      tokenizer: ${TOKENIZER:-openai-community/gpt2}
      append-eos: true
      output: ${OUT:-out}/documents
  # No shuffle and no mix, which would write every row again: the loader does both.
  - pack: {length: 2048, keep-versions: 7, output: "${OUT:-out}/packed"}
