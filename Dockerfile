# One image for the server and its workers. BASE needs Python 3.11 or newer, with venv.
ARG BASE=python:3.13-slim
FROM ${BASE}

ENV VIRTUAL_ENV=/opt/mapmill PATH=/opt/mapmill/bin:/usr/local/bin:/usr/bin:/bin

# Dependencies come first, so that a change to the code reuses their layer.
COPY pyproject.toml requirements.lock /usr/src/mapmill/
RUN cd /usr/src/mapmill \
    && python3 -m venv /opt/mapmill \
    && pip install --no-cache-dir --disable-pip-version-check -c requirements.lock uv \
    && uv pip install --no-cache --compile-bytecode -c requirements.lock -r pyproject.toml \
        --extra s3 --extra kubernetes --extra mrjob

COPY README.md /usr/src/mapmill/
COPY src /usr/src/mapmill/src
RUN uv pip install --no-cache --no-deps --build-constraints /usr/src/mapmill/requirements.lock /usr/src/mapmill \
    && python -m compileall -q /opt/mapmill/lib/*/site-packages/mapmill \
    && echo "mapmill:x:10001:10001::/tmp:/bin/false" >> /etc/passwd \
    && echo "mapmill:x:10001:" >> /etc/group

# Nothing outside /tmp is written to, so the root can be read-only.
USER 10001:10001
ENV HOME=/tmp MAPMILL_LISTEN=0.0.0.0:8470
WORKDIR /tmp
EXPOSE 8470 8471
ENTRYPOINT ["mr"]
CMD ["server"]
