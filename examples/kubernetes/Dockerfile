# From the repository's root: docker build -f examples/kubernetes/Dockerfile -t ripstop-example .
FROM python:3.12-bookworm AS build
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl torchvision
COPY examples /examples
WORKDIR /work
ENTRYPOINT ["ripstop"]
