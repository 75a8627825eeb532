# The trainer. Build it from the repository's root: see docs/scaling.md.
ARG BASE=public.ecr.aws/docker/library/python:3.11-slim-bookworm
FROM ${BASE}

# Triton compiles its launchers with gcc when it first runs, and longrein its CPU kernels.
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap buildah gcc git libc6-dev skopeo slirp4netns \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
ARG EXTRAS=kubernetes,lora,mcp,tensorboard
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

# Runs, models and images all lie in the folder that is mounted here.
WORKDIR /job
ENV HF_HOME=/job/.cache/huggingface LONGREIN_CACHE=/job/.cache/longrein
ENTRYPOINT ["longrein"]
CMD ["train"]
