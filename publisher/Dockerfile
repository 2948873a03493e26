# `make images` builds this from dist/context/publisher, which holds pinned inputs alone.
FROM scratch
COPY system/ /
COPY wheels/ code/ /usr/local/lib/python3.11/dist-packages/
COPY underseal-publisher /usr/local/bin/
# A new volume takes its owner from the image.
COPY --chown=65532:65532 empty/ /var/lib/underseal/
COPY --chown=65532:65532 empty/ /var/lib/issuer/
ENV PATH=/usr/local/bin:/usr/bin
USER 65532:65532
ENTRYPOINT ["underseal-publisher"]
