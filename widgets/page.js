// The explorer as an offline page.

import { createApp } from "./app.js";
import { answersOf } from "./backend.js";

const content = JSON.parse(document.getElementById("content").textContent);
const page = createApp({ edit: null, report() {} });
const refuse = () =>
  Promise.reject(new Error("This page does not hold that much detail. pk.explore in a notebook does."));
document.body.append(page.element);
page.open(answersOf(content.answers, refuse), content.selection, false);
