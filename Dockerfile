FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path cli --root /built

FROM debian:trixie-slim
RUN install --directory --owner 10001 --group 0 --mode 0770 /var/lib/uringlog
COPY --from=build /built/bin/uringlog /usr/local/bin/
USER 10001
WORKDIR /var/lib/uringlog
VOLUME /var/lib/uringlog
EXPOSE 9092
ENTRYPOINT ["uringlog"]
# This command exits with an error unless authentication is configured or --allow-anonymous is passed.
CMD ["serve", "--listen", ":9092"]
