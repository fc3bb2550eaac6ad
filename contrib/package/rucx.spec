# `make rpm` defines rucx_version, and rucx_stage, the tree to pack.

# The libraries have UCX's sonames, but no loader looks where they lie. So they must neither
# satisfy a package that needs UCX, nor bring UCX in by needing each other.
%global __provides_exclude_from .*
%global __requires_exclude ^libuc
%global __requires_exclude_from /(pkgconfig|cmake)/
# The tree is packed as it is.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: rucx
Version: %{rucx_version}
Release: 1
Summary: UCX-style communication over shared memory, TCP and RDMA
License: Apache-2.0
Recommends: libibverbs

%description
The rucx command, and a library with the C ABI of UCX. The library lies in
/usr/lib/rucx, beside any UCX of the system: `rucx run` starts a program on it.

%install
cp -a "%{rucx_stage}/." "%{buildroot}"

%files
/usr/bin/rucx
/usr/lib/rucx
%license /usr/share/licenses/rucx
%doc /usr/share/doc/rucx
%doc /usr/share/man/man1/*
/usr/share/bash-completion/completions/rucx
/usr/share/fish/vendor_completions.d/rucx.fish
/usr/share/zsh/site-functions/_rucx
