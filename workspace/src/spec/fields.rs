//! A request's fields, as its JSON Schema describes them. Spec files, MCP and HTTP all read requests through this.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::{Map, Value, json};

use crate::{Error, ErrorKind, Result};

/// A JSON object.
pub type Object = Map<String, Value>;

const MAX_ITEMS: usize = 10_000;

/// The fields of a request, or of an object inside one.
#[derive(Clone)]
pub struct Fields(pub Vec<Field>);

/// One field.
#[derive(Clone)]
pub struct Field {
    /// Its key.
    pub name: String,
    /// Its doc comment.
    pub description: String,
    /// Whether it must be given.
    pub is_required: bool,
    /// What it takes.
    pub shape: Shape,
}

/// The JSON that a field takes.
#[derive(Clone)]
#[expect(missing_docs, reason = "the names are those of JSON Schema")]
pub enum Shape {
    Boolean,
    /// A whole number that is not negative, up to this.
    Integer(u64),
    Number,
    String,
    Array(Box<Shape>),
    /// An object whose keys are free and whose values are strings.
    Map,
    Object(Fields),
    /// The first can express every value.
    AnyOf(Vec<Shape>),
}

/// How much of what a field takes its schema shows.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Only the first of its shapes, since some models' APIs refuse a choice of types.
    Usual,
    /// Every shape.
    Exact,
}

impl Shape {
    /// Null is left out, since it stands for a field that is absent.
    fn of(schema: &Value) -> Self {
        if let Some(choices) = schema["anyOf"].as_array() {
            let mut shapes = Vec::new();
            for choice in choices.iter().filter(|choice| choice["type"] != "null") {
                shapes.extend_from_slice(Self::of(choice).choices());
            }
            return if shapes.len() == 1 { shapes.remove(0) } else { Self::AnyOf(shapes) };
        }
        match schema["type"].as_str().or(schema["type"][0].as_str()) {
            Some("boolean") => Self::Boolean,
            Some("integer") => {
                let most = if schema["format"] == "uint32" { u32::MAX.into() } else { u64::MAX };
                Self::Integer(schema["maximum"].as_u64().unwrap_or(most))
            }
            Some("number") => Self::Number,
            Some("string") => Self::String,
            Some("array") => Self::Array(Self::of(&schema["items"]).into()),
            Some("object") if schema["properties"].is_object() => Self::Object(Fields::of_schema(schema)),
            Some("object") => Self::Map,
            _ => panic!("a request's field has a type that is not supported: {schema}"),
        }
    }

    /// Each shape that it may be.
    pub fn choices(&self) -> &[Self] {
        if let Self::AnyOf(shapes) = self { shapes } else { std::slice::from_ref(self) }
    }

    /// As JSON Schema.
    pub fn schema(&self, detail: Detail) -> Value {
        match self {
            Self::Boolean => json!({ "type": "boolean" }),
            Self::Integer(u64::MAX) => json!({ "type": "integer", "minimum": 0 }),
            Self::Integer(most) => json!({ "type": "integer", "minimum": 0, "maximum": most }),
            Self::Number => json!({ "type": "number" }),
            Self::String => json!({ "type": "string" }),
            Self::Array(item) => json!({ "type": "array", "items": item.schema(detail) }),
            Self::Map => json!({ "type": "object", "additionalProperties": { "type": "string" } }),
            Self::Object(fields) => fields.schema(detail, |_| true).into(),
            Self::AnyOf(shapes) if detail == Detail::Usual => shapes[0].schema(detail),
            Self::AnyOf(shapes) => {
                json!({ "anyOf": Vec::from_iter(shapes.iter().map(|shape| shape.schema(detail))) })
            }
        }
    }

    /// What it is, as in "it should be …".
    pub fn describe(&self) -> String {
        match self {
            Self::Boolean => "true or false".into(),
            Self::Integer(u64::MAX) => "a whole number".into(),
            Self::Integer(most) => format!("a whole number up to {most}"),
            Self::Number => "a number".into(),
            Self::String => "a string".into(),
            Self::Array(_) => "a list".into(),
            Self::Map => "an object of strings".into(),
            Self::Object(_) => "an object".into(),
            Self::AnyOf(shapes) => Vec::from_iter(shapes.iter().map(Self::describe)).join(" or "),
        }
    }

    /// An error never quotes the value, which may be a secret that was typed by mistake.
    fn check(&self, name: &str, value: &Value) -> Result<()> {
        let len = value.as_array().map(Vec::len).or(value.as_object().map(Map::len));
        if len.is_some_and(|len| len > MAX_ITEMS) {
            return Err(Error::invalid(format!("{name} has over {MAX_ITEMS} items"), "Give fewer."));
        }
        for shape in self.choices() {
            match (shape, value) {
                (Self::Boolean, Value::Bool(_))
                | (Self::Number, Value::Number(_))
                | (Self::String, Value::String(_)) => return Ok(()),
                (Self::Integer(most), _) if value.as_u64().is_some_and(|number| number <= *most) => {
                    return Ok(());
                }
                (Self::Map, Value::Object(pairs)) if pairs.values().all(Value::is_string) => return Ok(()),
                (Self::Object(fields), Value::Object(given)) => {
                    return fields.check(&format!("{name}."), given);
                }
                (Self::Array(shape), Value::Array(items)) => {
                    return items
                        .iter()
                        .enumerate()
                        .try_for_each(|(index, item)| shape.check(&format!("{name}[{index}]"), item));
                }
                _ => {}
            }
        }
        Err(self.mismatch(name))
    }

    /// The error for a value of another shape.
    pub fn mismatch(&self, name: &str) -> Error {
        Error::invalid(format!("{name} should be {}", self.describe()), "Give it in that form.")
    }
}

impl Field {
    /// As JSON Schema.
    pub fn schema(&self, detail: Detail) -> Value {
        let mut schema = self.shape.schema(detail);
        if detail == Detail::Exact && !self.is_required {
            let choices = self.shape.choices().iter().map(|shape| shape.schema(detail));
            schema = json!({ "anyOf": Vec::from_iter(choices.chain([json!({ "type": "null" })])) });
        }
        if !self.description.is_empty() {
            schema["description"] = self.description.clone().into();
        }
        schema
    }
}

impl Fields {
    /// Those of the request `T`.
    pub fn of<T: JsonSchema>() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
        Self::of_schema(settings.into_generator().into_root_schema_for::<T>().as_value())
    }

    fn of_schema(schema: &Value) -> Self {
        let field = |(name, property): (&String, &Value)| Field {
            name: name.clone(),
            description: property["description"].as_str().unwrap_or_default().into(),
            is_required: schema["required"]
                .as_array()
                .is_some_and(|names| names.iter().any(|one| one == name)),
            shape: Shape::of(property),
        };
        Self(schema["properties"].as_object().into_iter().flatten().map(field).collect())
    }

    /// The field called `name`.
    pub fn get(&self, name: &str) -> Result<&Field> {
        self.0.iter().find(|field| field.name == name).ok_or_else(|| {
            let names = Vec::from_iter(self.0.iter().map(|field| &*field.name));
            let remedy = if names.is_empty() {
                "Give none.".into()
            } else {
                format!("The fields are {}.", names.join(", "))
            };
            Error::invalid(format!("there is no field named \"{name:.100}\""), remedy)
        })
    }

    /// The schema of an object that has the fields which are `wanted`.
    pub fn schema(&self, detail: Detail, wanted: impl Fn(&str) -> bool) -> Object {
        let fields = || self.0.iter().filter(|field| wanted(&field.name));
        let properties: Object = fields().map(|field| (field.name.clone(), field.schema(detail))).collect();
        let required = Vec::from_iter(fields().filter(|field| field.is_required).map(|field| &field.name));
        Object::from_iter([
            ("type".into(), "object".into()),
            ("properties".into(), properties.into()),
            ("required".into(), json!(required)),
            ("additionalProperties".into(), false.into()),
        ])
    }

    /// Checks the names and shapes in `given`. `prefix` goes before each name in an error.
    pub fn check(&self, prefix: &str, given: &Object) -> Result<()> {
        for (name, value) in given {
            let field = self.get(name)?;
            if !value.is_null() {
                field.shape.check(&format!("{prefix}{name}"), value)?;
            }
        }
        match self
            .0
            .iter()
            .find(|field| field.is_required && given.get(&field.name).is_none_or(Value::is_null))
        {
            Some(field) => {
                Err(Error::invalid(format!("the field {prefix}{} is missing", field.name), "Add it."))
            }
            None => Ok(()),
        }
    }

    /// The request that `given` holds, once [`check`](Self::check) has passed it. An error names its field.
    pub fn parse<T: DeserializeOwned>(&self, given: &Object) -> Result<T> {
        let parse = |wanted: &dyn Fn(&str) -> bool| {
            let entries = given.iter().filter(|(name, value)| wanted(name) && !value.is_null());
            T::deserialize(MapDeserializer::<_, serde_json::Error>::new(
                entries.map(|(name, value)| (name.as_str(), value)),
            ))
        };
        let is_required = |name: &str| self.get(name).is_ok_and(|field| field.is_required);
        parse(&|_| true).map_err(|error| {
            // Serde does not say which field of a flattened struct failed, so each is tried alone.
            let fails_alone = |name: &String| {
                Some((name.clone(), parse(&|other| other == name || is_required(other)).err()?))
            };
            let (name, error) = given.keys().find_map(fails_alone).unwrap_or(("the request".into(), error));
            Error::invalid(format!("{name}: {error:.1000}"), format!("Correct {name}."))
        })
    }

    /// `error`, with each flag that stands for one of these fields spelled as `spell` gives that field.
    pub fn rename_flags(&self, error: &Error, spell: impl Fn(&str) -> String) -> Error {
        let rename_flags = |text: &str| {
            // What is in quotes is the caller's own text, or a command to type.
            let mut is_quoted = false;
            let word = |word: &str| {
                let flag = word.strip_prefix("--").filter(|_| !is_quoted);
                is_quoted ^= word.matches(['"', '`']).count() % 2 == 1;
                let flag = flag.unwrap_or_default();
                let (name, rest) = flag
                    .split_at(flag.find(|c: char| !c.is_ascii_lowercase() && c != '-').unwrap_or(flag.len()));
                let name = name.replace('-', "_");
                if self.0.iter().any(|field| field.name == name) { spell(&name) + rest } else { word.into() }
            };
            Vec::from_iter(text.split(' ').map(word)).join(" ")
        };
        // A caller who is denied must ask the operator for a flag of the server's.
        let remedy = match error.kind() {
            ErrorKind::PolicyDenied => error.remediation().into(),
            _ => rename_flags(error.remediation()),
        };
        Error::new(error.kind(), rename_flags(&error.to_string()), remedy)
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::spec::Spec;

    #[test]
    fn the_fields_of_a_spec_are_its_flags() {
        let command = Spec::augment_args(clap::Command::new("create"));
        let mut flags =
            Vec::from_iter(command.get_arguments().map(|flag| flag.get_long().unwrap().replace('-', "_")));
        let mut fields = Vec::from_iter(Fields::of::<Spec>().0.into_iter().map(|field| field.name));
        flags.sort();
        fields.sort();
        assert_eq!(flags, fields);
    }

    #[test]
    fn flags_are_respelled_unless_they_are_quoted_or_are_no_field() {
        let error =
            Error::invalid("--size-mib, not \"a --cpus b\" or --json", "Use `start --cold`, or --cold.");
        let error = Fields::of::<Spec>().rename_flags(&error, str::to_uppercase);
        assert_eq!(error.to_string(), "SIZE_MIB, not \"a --cpus b\" or --json");
        assert_eq!(error.remediation(), "Use `start --cold`, or COLD.");
    }
}
