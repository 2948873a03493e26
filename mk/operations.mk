# Prometheus and Caddy. Debian's packages are only unpacked, as installing them starts services.
interop: .cache/operations/installed

.cache/operations/installed:
	mkdir -p $(@D)
	cd $(@D) && apt-get download -qq prometheus caddy && for deb in *.deb; do dpkg-deb --extract $$deb .; done && rm *.deb
	@touch $@
