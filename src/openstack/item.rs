//! Reading the items of a listing one by one, so that an odd one does not hide the others.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::model::call::Fault;
use crate::text::one_line;

/// An item that does not have the shape of its kind.
#[derive(Clone, Debug)]
pub struct Odd {
    fields: Map<String, Value>,
    /// What is wrong with it. It quotes no value, which could be a secret.
    pub problem: String,
}

impl Odd {
    pub fn text(&self, field: &str) -> Option<&str> {
        self.fields.get(field)?.as_str().filter(|text| !text.is_empty())
    }

    pub fn tags(&self) -> impl Iterator<Item = &str> {
        let tags = self.fields.get("tags").and_then(Value::as_array);
        tags.into_iter().flatten().filter_map(Value::as_str)
    }

    /// `kind` is what it should have been, such as `node`.
    pub fn describe(&self, kind: &str) -> String {
        let label = ["name", "hostname", "uuid", "id"].into_iter().find_map(|key| self.text(key));
        one_line(&format!("{kind} {} {}", label.unwrap_or("without an id"), self.problem))
    }

    pub fn fault(&self, kind: &str) -> Fault {
        Fault::Lost(self.describe(kind))
    }
}

/// Each item of a JSON list. `None` if it is no list.
pub fn list<T: DeserializeOwned>(json: &[u8]) -> Option<Vec<Result<T, Odd>>> {
    if let Ok(items) = serde_json::from_slice::<Vec<T>>(json) {
        return Some(items.into_iter().map(Ok).collect());
    }
    let items: Vec<Map<String, Value>> = serde_json::from_slice(json).ok()?;
    Some(items.into_iter().map(read).collect())
}

/// A null counts as a field that is left out, and an item with no name has an empty one.
pub fn read<T: DeserializeOwned>(mut fields: Map<String, Value>) -> Result<T, Odd> {
    fields.retain(|_, value| !value.is_null());
    // Each field goes on its own line, so that the line of serde's error identifies the field.
    let lines: Vec<String> =
        fields.iter().map(|(key, value)| format!("{}:{value} ", Value::from(&**key))).collect();
    let json = format!("{{{}\n}}", lines.join(",\n"));
    let error = match serde_json::from_slice(json.as_bytes()) {
        Ok(item) => return Ok(item),
        Err(error) => error,
    };
    let problem = match fields.keys().nth(error.line().saturating_sub(1)) {
        Some(field) => format!("has an unreadable `{field}`"),
        None => match error.to_string().split('`').nth(1) {
            Some("name") if !fields.contains_key("name") => {
                fields.insert("name".into(), "".into());
                return read(fields);
            }
            Some(field) => format!("has no `{field}`"),
            None => "is unreadable".into(),
        },
    };
    Err(Odd { fields, problem })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct Thing {
        name: String,
        up: bool,
        #[serde(default)]
        locked: bool,
    }

    #[test]
    fn an_odd_item_is_named_with_its_field_and_hides_no_other() {
        let json = r#"[{"name": null, "up": true, "locked": null}, {"name": "b", "up": null},
            {"id": "c", "locked": "a secret", "up": true}, {"name": "d", "up": 7}]"#;
        let items = list::<Thing>(json.as_bytes()).unwrap().into_iter();
        let items: Vec<_> = items.map(|item| item.map_err(|odd| odd.describe("thing"))).collect();
        let expected = [
            Ok(Thing { name: String::new(), up: true, locked: false }),
            Err("thing b has no `up`".into()),
            Err("thing c has an unreadable `locked`".into()),
            Err("thing d has an unreadable `up`".into()),
        ];
        assert_eq!(items, expected);
    }
}
