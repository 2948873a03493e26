# `make images` builds this from dist/context/relay, which holds pinned inputs alone.
FROM scratch
COPY system/ /
COPY wheels/ code/ /usr/local/lib/python3.11/dist-packages/
COPY underseal-relay /usr/local/bin/
ENV PATH=/usr/local/bin:/usr/bin
USER 65532:65532
ENTRYPOINT ["underseal-relay"]
