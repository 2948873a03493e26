# `make images` builds this from dist/context/gateway, which holds pinned inputs alone.
FROM scratch
COPY system/ /
COPY wheels/ code/ /usr/local/lib/python3.11/dist-packages/
COPY underseal-gateway /usr/local/bin/
# A new volume takes its owner from the image. The fetch step runs as 65532; the gateway needs
# root to quote, which its compose file grants.
COPY --chown=65532:65532 empty/ /weights/
COPY empty/ /var/lib/underseal/
ENV PATH=/usr/local/bin:/usr/bin
USER 65532:65532
ENTRYPOINT ["underseal-gateway"]
