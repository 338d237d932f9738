# From the root of a clone: docker build --file deploy/Dockerfile --tag tokenmill:0.2.0 .
# It builds under BuildKit, and under buildah.

FROM python:3.11-slim AS base
ENV PATH=/opt/tokenmill/bin:$PATH TOKENMILL_CACHE=/opt/tokenmill/kernels PYTHONUNBUFFERED=1

FROM base AS build
COPY . /source
# Such as pyarrow==27.0.0
ARG PINS=""
RUN python -m venv /opt/tokenmill && pip install --no-cache-dir "/source[postgres,web]" $PINS
# The kernels are compiled for a family of processors, since the machine that builds is not the one that runs.
# ENV cannot depend on the architecture, so Python sets Numba's two variables as it starts.
ARG CPU=x86-64-v3
RUN [ "$(uname -m)" = x86_64 ] || CPU=generic; cd /opt/tokenmill/lib/python*/site-packages \
    && echo "import os; os.environ.setdefault('NUMBA_CPU_NAME', '$CPU'); os.environ.setdefault('NUMBA_CPU_FEATURES', '')" > processor.pth
# The cache goes by the times of the source files, and a layer keeps only whole seconds of those.
RUN find /opt/tokenmill -path '*/site-packages/tokenmill/*.py' -exec touch --date=2000-01-01 {} + \
    && python -m compileall -q /opt/tokenmill/lib/python*/site-packages/tokenmill
# These cover every kind of model. Another tokenizer may cost each new pod some seconds, unless it is named here.
ARG TOKENIZERS="openai-community/gpt2 google-bert/bert-base-multilingual-uncased FacebookAI/xlm-roberta-base"
RUN python /source/deploy/compile_kernels.py $TOKENIZERS && chmod -R a+rX /opt/tokenmill/kernels

FROM base
RUN useradd --uid 10001 --create-home tokenmill
COPY --from=build /opt/tokenmill /opt/tokenmill
USER 10001:10001
WORKDIR /home/tokenmill
ENTRYPOINT ["tokenmill"]
CMD ["--help"]
