//! Generates `include/ucp/api/ucp_def.h` from this crate, and fails if the file differs.
//! `make header` brings it up to date.

use std::{env, fs, path::Path};

use cbindgen::{Builder, Config, DocumentationStyle, ItemType, Language};

use crate::abi::{ENUMERATIONS, HANDLES};

/// What macros declare, which cbindgen cannot see.
fn prelude() -> String {
    let mut text = String::from("\n");
    for (name, tag) in HANDLES {
        text += &format!("typedef struct {tag} *{name};\n");
    }
    for it in ENUMERATIONS {
        let packed = if it.packed { " __attribute__((packed))" } else { "" };
        text += &format!("\n//{}\ntypedef enum {} {{\n", it.doc, it.name.trim_end_matches("_t"));
        for (member, value) in it.members {
            text += &format!("  {member} = {value},\n");
        }
        text += &format!("}}{packed} {};\n", it.name);
    }
    text + "
extern const char *ucs_memory_type_names[];
extern const char *ucs_memory_type_descs[];
extern const char *ucs_thread_mode_names[];"
}

#[allow(clippy::field_reassign_with_default)] // Its nested options can only be set this way.
fn generate(root: &Path) -> String {
    let mut config = Config::default();
    config.language = Language::C;
    config.header = Some(
        "// Generated from the sources of rucx by `make header`. Include <ucp/api/ucp.h>.".into(),
    );
    config.include_guard = Some("UCP_DEF_H_".into());
    config.no_includes = true;
    config.sys_includes =
        ["stddef.h", "stdint.h", "stdio.h", "sys/socket.h", "sys/types.h"].map(String::from).into();
    config.after_includes = Some(prelude());
    config.cpp_compat = true;
    config.usize_is_size_t = true;
    config.documentation_style = DocumentationStyle::C99;
    config.function.args = cbindgen::Layout::Horizontal;
    config.export.item_types = vec![
        ItemType::Structs,
        ItemType::Unions,
        ItemType::Typedefs,
        ItemType::OpaqueItems,
        ItemType::Functions,
    ];
    for name in ["sockaddr", "sockaddr_storage"] {
        config.export.rename.insert(name.into(), format!("struct {name}"));
    }
    config
        .export
        .rename
        .insert("UCP_ENTITY_NAME_MAX".into(), crate::abi::UCP_ENTITY_NAME_MAX.to_string());
    let unreferenced = ["ucp_dt_iov_t", "ucp_dt_local_sgl_t", "ucp_dt_remote_sgl_t"];
    config.export.include.extend(unreferenced.map(String::from));

    // The other modules export no part of UCP, or nothing at all.
    let modules = "abi/types status config context create worker progress connect listener report request \
                   datatype tag am am_receive stream memory rma atomic device";
    let sources = modules.split_whitespace().map(|module| root.join(format!("src/{module}.rs")));
    let builder = sources.fold(Builder::new().with_config(config), Builder::with_src);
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

#[test]
fn the_header_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (path, fresh) = (root.join("include/ucp/api/ucp_def.h"), generate(root));
    if env::var_os("RUCX_WRITE_HEADER").is_some() {
        fs::write(&path, &fresh).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == fresh, "the header is stale: run `make header`");
}
