// The explorers, by the name that Python gives each.

import { createApp } from "./app.js";
import { createSearchApp } from "./search_app.js";

export const APPS = { tensors: createApp, search: createSearchApp };
