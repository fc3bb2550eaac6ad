//! Generates tonic's client and server from a description in Rust, which needs no `protoc`.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = Method::builder()
        .name("answer")
        .route_name("Answer")
        .input_type("crate::grpc::Payload")
        .output_type("crate::grpc::Payload")
        .codec_path("tonic_prost::ProstCodec");
    let service = Service::builder().name("Work").package("bench").method(method.build());
    Builder::new().compile(&[service.build()]);
}
