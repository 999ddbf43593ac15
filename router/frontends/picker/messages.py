"""The part of Envoy's `envoy.service.ext_proc.v3` messages that a picker uses.

They are declared here because the published `xds-protos` overwrites OpenTelemetry's own modules.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
FULL_DUPLEX_STREAMED = 4
OVERWRITE = 2

_MESSAGES = {
    "Header": {1: "string key", 2: "string value", 3: "bytes raw_value"},
    "HeaderMap": {1: "repeated Header headers"},
    "Headers": {1: "HeaderMap headers", 3: "bool end_of_stream"},
    "Body": {1: "bytes body", 2: "bool end_of_stream"},
    "Namespace": {1: "string key", 2: ".google.protobuf.Struct value"},
    "Metadata": {1: "repeated Namespace filter_metadata"},
    "Modes": {1: "int32 request_body_mode", 2: "int32 response_body_mode"},
    "ProcessingRequest": {
        2: "Headers request_headers",
        3: "Headers response_headers",
        4: "Body request_body",
        5: "Body response_body",
        8: "Metadata metadata_context",
        11: "Modes protocol_config",
    },
    "SetHeader": {1: "Header header", 3: "int32 append_action"},
    "HeaderMutation": {1: "repeated SetHeader set_headers", 2: "repeated string remove_headers"},
    "BodyMutation": {3: "Body streamed_response"},
    "Mutations": {2: "HeaderMutation header_mutation", 3: "BodyMutation body_mutation"},
    "Answer": {1: "Mutations response"},
    "Status": {1: "int32 code"},
    "Immediate": {1: "Status status", 2: "HeaderMutation headers", 3: "bytes body"},
    "ProcessingResponse": {
        1: "Answer request_headers",
        2: "Answer response_headers",
        3: "Answer request_body",
        4: "Answer response_body",
        7: "Immediate immediate_response",
        8: ".google.protobuf.Struct dynamic_metadata",
    },
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(
        name="prefixgate/ext_proc.proto",
        package="prefixgate",
        syntax="proto3",
        dependency=[struct_pb2.DESCRIPTOR.name],
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field_name = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, kind
    declared = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return {
        n: message_factory.GetMessageClass(m) for n, m in declared.message_types_by_name.items()
    }


_CLASSES = _message_classes()
ProcessingRequest = _CLASSES["ProcessingRequest"]
ProcessingResponse = _CLASSES["ProcessingResponse"]
