//! Generates `ucp_def.h` and `uct_def.h` from this crate, and fails if the files differ.
//! `make header` brings them up to date.

use std::{env, fs, path::Path};

use cbindgen::{Builder, Config, DocumentationStyle, ItemType, Language};

use crate::{
    abi::{self, Enumeration},
    libuct,
};

/// One generated header.
struct Header {
    /// `ucp` or `uct`.
    layer: &'static str,
    /// The modules whose types and entry points it declares.
    modules: &'static str,
    includes: &'static str,
    /// What macros declare, which cbindgen cannot see.
    handles: &'static [(&'static str, &'static str)],
    enumerations: &'static [Enumeration],
    /// Further declarations.
    data: &'static str,
    /// Types that no entry point names.
    unreferenced: &'static [&'static str],
}

const UCP: Header = Header {
    layer: "ucp",
    modules: "abi/types status config context create worker progress connect listener report request \
              datatype tag am am_receive stream memory rma atomic device",
    includes: "stddef.h stdint.h stdio.h sys/socket.h sys/types.h",
    handles: abi::HANDLES,
    enumerations: abi::ENUMERATIONS,
    data: "
extern const char *ucs_memory_type_names[];
extern const char *ucs_memory_type_descs[];
extern const char *ucs_thread_mode_names[];",
    unreferenced: &["ucp_dt_iov_t", "ucp_dt_local_sgl_t", "ucp_dt_remote_sgl_t"],
};

const UCT: Header = Header {
    layer: "uct",
    modules: "libuct/abi libuct/component libuct/md libuct/iface",
    includes: "ucs/async/async_fwd.h",
    handles: libuct::abi::HANDLES,
    enumerations: libuct::abi::ENUMERATIONS,
    data: "
// A word for each `uct_device_type_t`.
extern const char *uct_device_type_names[];",
    unreferenced: &[],
};

impl Header {
    fn prelude(&self) -> String {
        let mut text = String::from("\n");
        for (name, tag) in self.handles {
            text += &format!("typedef struct {tag} *{name};\n");
        }
        for it in self.enumerations {
            let packed = if it.packed { " __attribute__((packed))" } else { "" };
            let tag = match it.name {
                "ucp_wakeup_event_t" => "ucp_wakeup_event_types",
                name => name.trim_end_matches("_t"),
            };
            text += &format!("\n//{}\ntypedef enum {tag} {{\n", it.doc);
            for (member, value) in it.members {
                text += &format!("  {member} = {value},\n");
            }
            text += &format!("}}{packed} {};\n", it.name);
        }
        text + self.data
    }

    #[allow(clippy::field_reassign_with_default)] // Its nested options can only be set this way.
    fn config(&self) -> Config {
        let (mut config, layer) = (Config::default(), self.layer);
        config.language = Language::C;
        config.header = Some("// Generated from the sources of rucx by `make header`.".into());
        // Programs include this header alone, and expect the macros with it.
        config.trailer = Some(format!("#include <{layer}/api/{layer}.h>"));
        config.include_guard = Some(format!("{}_DEF_H_", layer.to_uppercase()));
        config.no_includes = true;
        config.sys_includes = self.includes.split(' ').map(String::from).collect();
        config.after_includes = Some(self.prelude());
        config.cpp_compat = true;
        config.usize_is_size_t = true;
        config.documentation_style = DocumentationStyle::C99;
        config.function.args = cbindgen::Layout::Horizontal;
        config.export.item_types = vec![
            ItemType::Constants,
            ItemType::Structs,
            ItemType::Unions,
            ItemType::Typedefs,
            ItemType::OpaqueItems,
            ItemType::Functions,
        ];
        if layer == "ucp" {
            // Its modules' constants are not part of the API.
            config.export.item_types.remove(0);
        }
        for name in ["sockaddr", "sockaddr_storage"] {
            config.export.rename.insert(name.into(), format!("struct {name}"));
        }
        let name_size = abi::UCP_ENTITY_NAME_MAX.to_string();
        config.export.rename.insert("UCP_ENTITY_NAME_MAX".into(), name_size);
        config.export.include = self.unreferenced.iter().map(|&name| name.into()).collect();
        config
    }

    fn generate(&self, root: &Path) -> String {
        let sources = self.modules.split_whitespace().map(|it| root.join(format!("src/{it}.rs")));
        let builder = sources.fold(Builder::new().with_config(self.config()), Builder::with_src);
        let mut bytes = Vec::new();
        builder.generate().expect("the sources parse").write(&mut bytes);

        // UCX's structure tags are its type names without the `_t`.
        let text = String::from_utf8(bytes).expect("the sources are UTF-8");
        let untag = |part: &str| {
            let (name, rest) = part.split_at(part.find([' ', ';']).unwrap_or(0));
            format!("{}{rest}", name.trim_end_matches("_t"))
        };
        text.split("struct ").map(untag).collect::<Vec<_>>().join("struct ")
    }
}

#[test]
fn the_headers_are_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for header in [UCP, UCT] {
        let name = format!("include/{0}/api/{0}_def.h", header.layer);
        let (path, fresh) = (root.join(&name), header.generate(root));
        if env::var_os("RUCX_WRITE_HEADER").is_some() {
            fs::write(&path, &fresh).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == fresh, "{name} is stale: run `make header`");
    }
}
