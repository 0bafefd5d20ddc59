# Answers a question from a folder of text files, and names the files that it used.
# omnistage run rag "When does the last ferry leave?" --set search.init_kwargs.folder=my-notes
stages:
  embed:
    type: embedding
    model: &embedder sentence-transformers/all-MiniLM-L6-v2
    inputs: {text: request.prompt}
    defaults: {prompt_name: query}
  search:
    type: function
    call: ./rag.py:Search
    init_kwargs:
      folder: null  # null is the sample in rag_notes/
      embedder: {model: *embedder}  # the options of the stage that embeds the files
    init_timeout: 3600
    inputs: {question: request.prompt, embedding: embed.embedding}
    defaults: {count: 12}
  rerank:
    type: rerank
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    inputs: {query: request.prompt, documents: search.value.texts}
  sources:
    type: function
    call: ./rag.py:best
    inline: true
    inputs: {texts: search.value.texts, files: search.value.files, scores: rerank.scores}
    defaults: {count: 3, margin: 5}  # the margin is in the reranker's logits
  writer:
    type: text
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    template: "{notes}\n\nAnswer from the text above, in one or two sentences.\nQuestion: {prompt}"
    inputs:
      prompt: request.prompt
      notes: {from: sources.value, transform: ./rag.py:notes}
    defaults: {max_tokens: 160, temperature: 0}
  answer:  # the writer's text, and then the names of the files
    type: function
    call: ./rag.py:cite
    inline: true
    inputs:
      pieces: {from: writer.text, stream: token}
      sources: sources.value
outputs: [sources, answer]
serve:
  routes:
    chat: {stage: writer, output: answer.value}
    rerank: false  # that stage reads its documents from `search`
