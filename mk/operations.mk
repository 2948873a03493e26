# Prometheus and HAProxy. Debian's packages are only unpacked, as installing them starts services.
interop: .cache/operations/installed

.cache/operations/installed: mk/operations.mk
	mkdir -p $(@D)
	cd $(@D) && apt-get download -qq prometheus haproxy liblua5.3-0 libopentracing-c-wrapper0 libopentracing1 \
		&& for deb in *.deb; do dpkg-deb --extract $$deb .; done && rm *.deb
	@touch $@
