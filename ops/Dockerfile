# From the repository's root: docker build -f ops/Dockerfile -t reach .
FROM python:3.14-slim-trixie AS build
RUN pip install --no-cache-dir uv==0.14.1 && uv venv /opt/reach
ENV VIRTUAL_ENV=/opt/reach UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /source
COPY pyproject.toml requirements.lock ./
RUN uv pip install --constraint requirements.lock --requirements pyproject.toml \
    --extra server --extra grpc --extra otel --extra soap --extra sql
COPY . .
RUN uv pip install --no-deps . && cp -r ops/compose /opt/reach/compose && chmod -R a+rX /opt/reach
# Outside the model cache, which each router's volume copies.
RUN ln -s "$(REACH_CACHE_DIR=/opt/reach/cache /opt/reach/bin/python -c \
    'from reach.embedding.training_environment import *; print(get_training_python().parents[1])')" /opt/reach/training
ENV REACH_TRAINING_PYTHON=/opt/reach/training/bin/python
# With the exported model in the image, a new router needs neither the network nor torch.
RUN REACH_CACHE_DIR=/var/cache/reach /opt/reach/bin/python -c "from reach.embedding.encoder import load_encoder; load_encoder()"

FROM python:3.14-slim-trixie
# A new volume takes the owner of the directory that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home reach \
    && install -d -o reach -g reach /secrets/platform /secrets/postgres /secrets/redis /secrets/grafana \
        /secrets/erp /secrets/shop /secrets/shop_reports
COPY --from=build /opt/reach /opt/reach
COPY --from=build --chown=10001:10001 /var/cache/reach /var/cache/reach
ENV PATH=/opt/reach/bin:$PATH \
    REACH_CACHE_DIR=/var/cache/reach \
    REACH_TRAINING_PYTHON=/opt/reach/training/bin/python \
    HF_HOME=/var/cache/reach/downloads \
    REACH_HUB__LISTEN=0.0.0.0:9090 \
    REACH_HEALTH_LISTEN=0.0.0.0:9464
USER 10001:10001
EXPOSE 9090 9464
CMD ["reach", "--help"]
