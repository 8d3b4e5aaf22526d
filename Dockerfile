FROM python:3.14-slim AS build
RUN python -m venv /opt/tracegrid
COPY . /source
RUN /opt/tracegrid/bin/pip install --no-cache-dir /source

FROM python:3.14-slim
COPY --from=build /opt/tracegrid /opt/tracegrid
# /data is for a volume that holds a SQLite store.
RUN useradd --uid 10001 --create-home tracegrid && install --directory --owner tracegrid --mode 700 /data
ENV PATH=/opt/tracegrid/bin:$PATH
# By number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /data
EXPOSE 50051 50052
ENTRYPOINT ["tracegrid"]
CMD ["--help"]
