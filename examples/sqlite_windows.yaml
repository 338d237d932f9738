# A table of documents as windows for a language model. examples/train_loop.py trains on them.
#   DATA=my/folder tokenmill run examples/sqlite_windows.yaml
memory: 2GB
steps:
  - tokenize:
      input: ${DATA}/docs.sqlite
      table: documents
      text: "{title} {text}"
      tokenizer: openai-community/gpt2
      max-length: 1024
      overflow: window
      emit: [length, labels]
      output: ${OUT:-out}/windows
