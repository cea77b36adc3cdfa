ARG BUILD_IMAGE=rust:1-bookworm
# Jobs run in this image too, so name one that has their programs.
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built

FROM ${RUN_IMAGE}
# A new volume gets the owner of the folder that it covers.
RUN mkdir /data /files /keys /secrets && chown 10001:10001 /data /files /keys /secrets
COPY --from=build /built/bin /usr/local/bin
USER 10001:10001
ENV SPACE_ACCESS=/data/access.toml
EXPOSE 7878
CMD ["space-server", "--data", "/data", "--listen", "0.0.0.0:7878"]
