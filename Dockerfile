# One image for every service in docker-compose.yml. BASE is any Debian image with Python 3.11 or later and venv.
ARG BASE=python:3.11-slim-bookworm

# Only this list leaves the stage, so other edits to pyproject.toml do not reinstall anything.
FROM ${BASE} AS requirements
COPY pyproject.toml .
RUN python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb")); \
print(*p["build-system"]["requires"], *p["project"]["dependencies"], sep="\n")' > /requirements.txt

FROM ${BASE} AS dependencies
RUN apt-get update && apt-get install -y --no-install-recommends dataset-fashion-mnist && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY constraints.txt /opt/
# Torch goes first, so that nothing else picks its version or its index. PyTorch's CPU index saves several GB.
ARG TORCH_INDEX=
RUN pip install -c /opt/constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY --from=requirements /requirements.txt /opt/
RUN pip install -c /opt/constraints.txt -r /opt/requirements.txt

# Anvil and Kubo, fetched as `fedledger run` fetches them. Node.js stays behind in this stage.
FROM dependencies AS programs
WORKDIR /src
COPY common/child.py common/errors.py fedledger/common/
COPY network/programs.py fedledger/network/
RUN mkdir /programs && python -c 'import shutil; from fedledger.network.programs import anvil, kubo; \
shutil.copy(anvil(), "/programs"); shutil.copy(kubo(), "/programs")'

# Only the wheel leaves this stage, so no stray file in the clone gets into the image.
FROM dependencies AS wheel
COPY . /src
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheel /src

FROM dependencies
COPY --from=programs /programs /usr/local/bin
ENV FEDLEDGER_ANVIL=anvil FEDLEDGER_KUBO=ipfs XDG_CACHE_HOME=/opt/cache
COPY --from=wheel /wheel /opt/wheel
# Reading Fashion-MNIST unpacks it into the cache, which all containers then share.
RUN pip install --no-deps /opt/wheel/*.whl \
    && python -c 'from fedledger.learning.tasks import FashionMnist; t = FashionMnist("mlp"); t.validation(); t.test()' \
    && chmod -R a+rX /opt/cache
COPY docker/serve.sh /usr/local/bin/serve
# A new volume takes the mode of its mount point. With this one, a container can run as any user.
RUN chmod 755 /usr/local/bin/serve \
    && install -d -m 1777 /state /swarm /invite $(seq -f /invites/aggregator-%g 3) $(seq -f /invites/peer-%g 6)

ENV HOME=/state USER=fedledger OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
USER 1000:1000
WORKDIR /state
CMD ["fedledger", "--help"]
