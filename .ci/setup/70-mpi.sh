# Open MPI, and `ip` for the test that puts ranks in network namespaces.
apt_install openmpi-bin iproute2
