# `make images` builds this from dist/context/client, which holds pinned inputs alone.
FROM scratch
COPY system/ /
COPY wheels/ code/ /usr/local/lib/python3.11/dist-packages/
COPY underseal /usr/local/bin/
# A new volume takes its owner from the image.
COPY --chown=65532:65532 empty/ /var/lib/underseal/
ENV PATH=/usr/local/bin:/usr/bin UNDERSEAL_STATE_DIR=/var/lib/underseal
USER 65532:65532
ENTRYPOINT ["underseal"]
