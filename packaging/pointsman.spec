# packaging/build lays out the files, and defines the pkg_ macros.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio

Name: pointsman
Version: %{pkg_version}
Release: %{pkg_release}
Summary: %{pkg_summary}
License: Apache-2.0
Group: System/Daemons
Packager: %{pkg_maintainer}
Requires: ca-certificates
Requires(post): systemd
Requires(preun): systemd
Requires(postun): systemd

%description
%{pkg_description}

%install
cp -a "%{pkg_tree}/." "%{buildroot}"

%post
systemd-sysusers pointsman.conf
if [ "$1" -eq 1 ]; then
    systemctl --no-reload preset pointsman.service || :
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload disable pointsman.service || :
    [ ! -d /run/systemd/system ] || systemctl stop pointsman.service || :
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    [ "$1" -eq 0 ] || systemctl try-restart pointsman.service || :
fi

%files
%dir /etc/pointsman
%dir /etc/pointsman/conf.d
%config(noreplace) /etc/pointsman/pointsman.toml
/usr/bin/pointsman
/usr/lib/systemd/system/pointsman.service
/usr/lib/sysusers.d/pointsman.conf
/usr/share/bash-completion/completions/pointsman
/usr/share/fish/vendor_completions.d/pointsman.fish
/usr/share/zsh/site-functions/_pointsman
/usr/share/pointsman
%doc /usr/share/doc/pointsman
%doc /usr/share/man/man[15]/*
%license /usr/share/licenses/pointsman

%changelog
* %{pkg_date} %{pkg_maintainer} - %{version}-%{release}
- Package pointsman %{version}.
