# Other implementations of the log's formats. Go's comes from Debian: golang-go and
# golang-golang-x-mod-dev.
interop: .cache/tlog/installed

.cache/tlog/installed: .cache/tlog/peers-installed .cache/tlog/sumdb-check
	@touch $@

# aics-witness needs Python 3.12.
.cache/tlog/peers-installed:
	@command -v micromamba >/dev/null || { echo "error: installing aics-witness needs micromamba" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/tlog/python --channel conda-forge python=3.12 pip
	.cache/tlog/python/bin/python -m pip install --quiet aics-tlog==0.2.1 aics-witness==0.1.0 tlog-scales==0.0.3
	@touch $@

.cache/tlog/sumdb-check: tests/interop/tlog/sumdb_check.go
	@dpkg -s golang-go golang-golang-x-mod-dev >/dev/null
	GO111MODULE=off GOPATH=/usr/share/gocode GOCACHE=$(CURDIR)/.cache/tlog/go go build -o $@ $<
