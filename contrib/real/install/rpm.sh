# shellcheck shell=bash disable=SC2016,SC2154 # contrib/real/install.sh sources this, and sets the variables.
# The RPM, in a scratch root whose only other packages are glibc 2.28 and UCX.

# wrap NAME [TAG]: makes $outside/NAME.rpm of the files in $scratch/NAME. It provides their sonames, as a distribution's does.
wrap() {
    cat >"$scratch/$1.spec" <<END
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w0.ufdio
Name: $1
Version: 1
Release: 1
Summary: $1
License: see its source
AutoReq: no
${2-}
%description
%install
cp -a "$scratch/$1/." %{buildroot}
%files
$(cd "$scratch/$1" && find . ! -type d | cut -c2-)
END
    rpmbuild -bb --quiet -D "_topdir $outside/rpmbuild" "$scratch/$1.spec" && mv "$outside/rpmbuild"/RPMS/*/"$1"-1-1.*.rpm "$outside/$1.rpm"
}

# For `away`.
in_root='in_root() { rpm --root "$outside/root" --dbpath /var/lib/rpm "$@"; };'

scratch_root() {
    old_libraries "$scratch/glibc" && chmod +x "$scratch"/glibc/lib64/* && wrap glibc 'Provides: rtld(GNU_HASH)' &&
        install -Dt "$scratch/ucx/usr/lib64" /usr/lib/*-linux-gnu/libuc[ptsm].so.0 &&
        install -Dt "$scratch/ucx/usr/bin" /usr/bin/ucx_{info,perftest} && wrap ucx &&
        away "$in_root"' in_root -i glibc.rpm ucx.rpm; in_root -q --provides ucx | grep -Fx "libucp.so.0()(64bit)"'
}

part_rpm() {
    need rpm rpm libucx0 ucx-utils && can_be_portable rpm || return
    check "make rpm" portable make rpm RPM="$outside/rucx.rpm" || return
    check "it provides only itself, and neither needs nor displaces UCX" away "$in_root"'
        in_root -qp --provides rucx.rpm >provides; grep "^rucx = " provides; grep -v "^rucx[ (]" provides && exit 1
        in_root -qp --conflicts --obsoletes rucx.rpm | grep . && exit 1
        in_root -qp --requires rucx.rpm >requires; grep -F "libc.so.6(GLIBC_2.28)" requires; ! grep -e libuc -e ucx requires'
    check "a scratch root with glibc 2.28 and UCX as packages" scratch_root || return
    check "it installs there beside UCX, and runs the main job" away "$in_root $on_old"'
        in_root -i rucx.rpm; in_root -V rucx ucx
        [ "$(in_root -q --whatprovides --qf "%{name}" "libucp.so.0()(64bit)")" = ucx ]
        on_old root /usr/bin/'"$job"'
        on_old root /usr/bin/rucx run /usr/bin/rucx info -v
        man -M root/usr/share/man rucx-info >/dev/null'
    check "UCX can be removed from under it, and it leaves no file" away "$in_root $on_old"'
        in_root -e ucx; on_old root /usr/bin/rucx run /usr/bin/rucx info -v
        in_root -e rucx; ! find root -name "*rucx*" -path "root/usr/*" | grep .'
}
